from tests.book import book  # noqa: F401
