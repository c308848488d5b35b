"""A hook for MkDocs. In the repository a page links to a program's real place; the site has it under `docs`."""


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](../../examples/source/", "](../examples/source/")
