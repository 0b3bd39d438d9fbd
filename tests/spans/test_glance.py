"""A glance passes over ordinary prose in scripts without spaces, but not over a phrase."""

import pytest

from spanwatch.content.results.glance import REMARK, glance
from spanwatch.content.results.reduction import reduce_result


def test_prose_whose_single_characters_are_in_many_phrases_needs_no_closer_look():
    assert glance("今天下午大家在长城上看到许多高山, 省里的工人回家前不断地截取照片".encode()) == 0


@pytest.mark.parametrize("remark", ["内容已截断", "內容已截斷", "内容已截斷", "内容 已 截 断", "Grüße: 内容已截断"])
def test_a_pair_is_found_in_either_form_of_its_characters_and_across_a_space(remark):
    assert glance(remark.encode()) & REMARK
    assert reduce_result(f"第一段的正文。\n{remark}").cut
