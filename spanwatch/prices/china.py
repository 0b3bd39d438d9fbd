"""The second catalogue: what models.dev lists for Chinese sellers. `deploy/china_prices.py` keeps its file."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from spanwatch.prices.settings import ModelPrice

# By a part of the server's name, or of the provider's. The first that fits counts.
_SELLERS = {
    "alibaba": re.compile(r"dashscope-(intl|us)|qwencloud"),
    "alibaba-cn": re.compile(r"dashscope|aliyun|alibaba|bailian|tongyi|^qwen"),
    "siliconflow": re.compile(r"siliconflow\.com"),
    "siliconflow-cn": re.compile(r"silicon(flow|cloud)"),
    "volcengine": re.compile(r"volces|volcengine|doubao|^ark$"),
    "baidu": re.compile(r"baidu|qianfan|wenxin"),
    "tencent-tokenhub": re.compile(r"tencent|hunyuan"),
    "stepfun": re.compile(r"stepfun"),
    "xiaomi": re.compile(r"xiaomi"),
}
# By how a model's name begins.
MAKERS = {"qwen": "alibaba-cn", "qwq": "alibaba-cn", "qvq": "alibaba-cn", "doubao": "volcengine", "ernie": "baidu"}
MAKERS |= {"hunyuan": "tencent-tokenhub", "glm": "zhipuai", "step-": "stepfun", "mimo": "xiaomi"}
_RELEASE = re.compile(r"(-(\d{4}-\d\d-\d\d|\d{8}|\d{6}|\d{4}|latest|preview))+$")


def seller_of(*names: str) -> str:
    """The seller that the first telling name of a server or a provider stands for, or ""."""
    return next((seller for name in names for seller, fits in _SELLERS.items() if fits.search(name)), "")


def maker_of(model: str) -> str:
    return next((maker for start, maker in MAKERS.items() if plain(model).startswith(start)), "")


def plain(model: str) -> str:
    """Sellers differ in case, prefixes and dots. SiliconFlow's "Pro/" has prices of its own."""
    name = model.lower().replace(".", "-")
    return ("pro/" if "pro" in name.split("/")[:-1] else "") + name.rpartition("/")[2]


def undated(model: str) -> str:
    """
    >>> undated("Doubao-1.5-pro-32k-250115")
    'doubao-1-5-pro-32k'
    """
    return _RELEASE.sub("", plain(model))


def price(seller: str, model: str) -> ModelPrice | None:
    """That of this release of the model, or else of its latest."""
    listed = _catalogue().get(seller, {}) if seller else {}
    alike = (name for name in sorted(listed, reverse=True) if undated(name) == undated(model))
    found = listed.get(plain(model)) or listed.get(undated(model)) or listed.get(next(alike, ""))
    return ModelPrice.model_validate(found) if found else None


@cache
def _catalogue() -> dict[str, dict[str, Any]]:
    text = files("spanwatch.prices").joinpath("china.json").read_bytes()
    return msgspec.json.decode(text, type=dict[str, dict[str, Any]])
