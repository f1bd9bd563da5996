import pytest

from megalm.runtime.formatting import format_size, format_table


def test_columns_line_up_even_with_wide_characters():
    rows = [["Corpus", "Lines"], ["日本語", "7"], ["en", "1,000,000"]]
    assert format_table(rows) == ["Corpus  Lines", "日本語  7", "en      1,000,000"]
    assert format_table(rows, justify="right") == [
        "Corpus      Lines",
        "日本語          7",
        "    en  1,000,000",
    ]


@pytest.mark.parametrize("terminal", ["dumb", "xterm-256color"])
def test_cells_are_never_cut_styled_or_read_as_markup(monkeypatch, terminal):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal}.items():
        monkeypatch.setenv(name, value)
    long = "[bold]a[/red] :smile: " * 500 + "end"
    assert format_table([["[b]", "File"], ["1", long]]) == ["[b]  File", f"1    {long}"]


def test_sizes_are_in_binary_units():
    assert [format_size(size) for size in (0, 1536, 80 * 2**30)] == ["0 B", "1.5 KiB", "80.0 GiB"]
