from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

MARKUP = "<img src=//example.test/a onerror=alert(1)>"


@pytest.mark.parametrize(
    ("path", "field", "upload"),
    [("", "layout", "open"), ("tune/", "dtype", "profile_file"), ("serve/", "model", "classes_file")],
)
def test_markup_in_a_link_or_a_files_name_stays_text(tab, path, field, upload):
    visitor = type(tab)(tab.page.context.browser.new_page(), tab.address)
    visitor.page.goto(f"{tab.address}{path}?{urlencode({'v': 1, field: MARKUP})}")
    expect(visitor["message"]).to_contain_text(MARKUP[:20])
    visitor.upload(upload, f"b{MARKUP}", b"not = = TOML")
    expect(visitor["message"]).to_contain_text(f"b{MARKUP}")
    assert not visitor.page.locator("img").count() and not visitor.troubles
    visitor.page.close()


def test_markup_in_a_lessons_link_stays_text(tab):
    visitor = type(tab)(tab.page.context.browser.new_page(), tab.address)
    visitor.page.goto(f"{tab.address}learn/?{urlencode({'page': 'diagnose', 'code': MARKUP})}")
    expect(visitor["message"]).to_contain_text(MARKUP)
    visitor.upload("add", MARKUP, b"no arrays")
    expect(visitor["status"]).to_contain_text(MARKUP)
    assert not visitor.page.locator("img").count() and not visitor.troubles
    visitor.page.close()
