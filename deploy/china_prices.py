"""Brings spanwatch/prices/china.json up to date from models.dev (MIT licence, copyright its contributors).

    curl -O https://models.dev/api.json && python deploy/china_prices.py api.json

A model that is no longer listed keeps its last price, since old spans are still read.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from spanwatch.prices import china
from spanwatch.spans.patterns import has_open_weights

FILE = Path(china.__file__).with_suffix(".json")
SELLERS = ("alibaba", "siliconflow", "siliconflow-cn", "volcengine", "tencent-tokenhub", *china.MAKERS.values())
# The makers of these are listed in part or not at all, so the middle one of their resellers' prices stands in.
RESOLD = ("doubao", "ernie", "hunyuan")


def rate(cost: dict) -> dict:
    optional = ("cache_read", "cache_write", "input_audio", "output_audio")
    return {"input": cost["input"], "output": cost["output"]} | {key: cost[key] for key in optional if cost.get(key)}


def prices(provider: dict) -> dict[str, dict]:
    """Without those of 0, which mostly stand for a subscription."""
    found = {}
    for name, model in provider["models"].items():
        if (cost := model.get("cost")) and cost["input"]:
            tiers = [{"above": tier["tier"]["size"]} | rate(tier) for tier in cost.get("tiers", ())]
            found[china.plain(name)] = rate(cost) | ({"tiers": tiers} if tiers else {})
    return found


def update(catalogue: dict[str, dict], providers: dict) -> None:
    offers = defaultdict(list)
    for seller, provider in providers.items():
        if seller in SELLERS:
            catalogue[seller] |= prices(provider)
        for name, price in prices(provider).items():
            if name.startswith(RESOLD):
                offers[china.undated(name)].append(price)
    for name, offered in offers.items():
        listed = catalogue[china.maker_of(name)]
        if has_open_weights(name) and len(offered) == 1:
            continue  # anyone may host it, so one offer says nothing of its maker's price
        if not any(china.undated(other) == name for other in listed):
            listed[name] = sorted(offered, key=lambda price: price["input"])[(len(offered) - 1) // 2]


if __name__ == "__main__":
    catalogue = defaultdict(dict, json.loads(FILE.read_text()))
    update(catalogue, json.loads(Path(sys.argv[1]).read_text()))
    blocks = []
    for seller, listed in sorted(catalogue.items()):
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(price)}" for name, price in sorted(listed.items()))
        blocks.append(f"{json.dumps(seller)}: {{\n{lines}\n}}")
    FILE.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
