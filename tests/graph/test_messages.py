from labextension import wire


def test_the_typescript_types_are_current():
    assert wire.TARGET.read_text(encoding="utf-8") == wire.generate(), "run `python labextension/wire.py`"
