"""luigid's task list in a browser."""


def open_list(page, luigid):
    page.goto("about:blank")  # a new fragment alone would not load the page again
    page.goto(f"{luigid.url}/static/visualiser/index.html#length=100", wait_until="networkidle")
    page.wait_for_selector("#taskTable .status-icon")


def row_of(page, luigid, name):
    open_list(page, luigid)
    return page.locator(f"#taskTable tr:has(td:text-is('{name}'))")


def task_list(page, luigid):
    """The name and the status in each row."""
    open_list(page, luigid)
    names, statuses = (page.locator(f"#taskTable td:nth-child({n})").all_text_contents() for n in (2, 1))
    return sorted(zip(names, map(str.strip, statuses), strict=True))
