from scripts import speed_tables


def test_documented_tables_match_stored_results():
    page = speed_tables.PAGE.read_text()
    assert speed_tables.update_tables(page) == page
