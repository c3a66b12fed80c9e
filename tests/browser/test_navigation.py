def test_the_header_leads_to_every_page(tab):
    for title in ("Tune", "Serve", "Learn", "Workbench"):
        tab.page.get_by_role("link", name=title, exact=True).click()
        tab.page.locator("nav [aria-current]", has_text=title).wait_for()
    tab["result"].wait_for()
    assert tab.finish() == "correct"
    assert tab.troubles == []
