from playwright.sync_api import expect


def test_from_a_click_on_the_pool_to_a_checked_kernel(tab):
    page = tab.page.context.browser.new_page(viewport={"width": 1440, "height": 900})
    serve = type(tab)(page, tab.address)
    serve.load("serve/?v=1&requests=12&model=qwen3-0.6b&prefix_tokens=64&prompt_tokens=32")
    assert serve.figure("finished") == "12"
    serve.set(pages=16)
    serve.finish()
    expect(serve["refusals"]).to_contain_text("the pool has 16")
    serve.set(pages="")
    serve.finish()
    expect(serve["pool"]).to_have_attribute("data-traces", "4")
    serve["pool"].hover()
    serve["pool"].click()
    expect(serve["sequences"]).to_contain_text("decode")

    page.goto(tab.address + serve["open_step"].get_attribute("href")[1:])
    serve["result"].wait_for()
    assert serve.finish() == "correct"
    assert serve["block_table"].locator("input").first.input_value()
    assert not serve.troubles
    page.close()
