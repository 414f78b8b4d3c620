"""The key that we make lies apart from the data, and is never replaced in silence."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fraudstream_core.pan import card_key
from fraudstream_core.pan.card_key import CardPolicy, LostKey
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.errors import BadSetting
from tests.support.card_numbers import KEY, VISA, everything_under
from tests.support.rows import batch_of, payment

TOKEN = "tok_khrndrrdhtdgfthdtdvgrrtcffktpgkh_1881"


@pytest.fixture(autouse=True)
def keys(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config" / "fraudstream" / "keys"


@pytest.fixture
def key_in_home():
    Path("home").mkdir()
    Path("home/card.key").write_text(f"{KEY}\n")
    return Path("home/card.key")


def tokens(home="home", **policy):
    return CardTokens(CardPolicy(**policy), Path(home))


def test_the_first_number_makes_a_key_outside_the_home_that_only_its_owner_can_read(keys):
    batch = batch_of([payment("a", card="c-1")])
    assert tokens().tokenise(batch) is batch and tokens().search_text(VISA) == "************1881"
    assert tokens().stored_ids(VISA) == [VISA] and not list(Path().iterdir())
    with ThreadPoolExecutor(4) as pool:
        (token,) = set(pool.map(lambda _: tokens().card(VISA), range(4)))
    (made,) = keys.iterdir()
    assert made.stat().st_mode & 0o777 == 0o600
    assert not any(made.read_bytes().strip() in data for _, data in everything_under(Path("home")))
    Path("home").rename("moved")
    elsewhere = tokens("moved"), tokens("other", key=made.read_text()), tokens("other", key_file=made)
    assert {each.card(VISA) for each in elsewhere} == {token} != {tokens("other").card(VISA)}


def test_a_home_whose_key_is_lost_gets_no_new_one(keys):
    token, (made,) = tokens().card(VISA), keys.iterdir()
    key = made.read_text()
    shutil.rmtree(keys)
    with pytest.raises(LostKey, match=made.name):
        tokens().card(VISA)
    assert tokens(key=key).card(VISA) == token


@pytest.mark.parametrize("policy", [{}, {"key": KEY}])
def test_a_key_in_the_home_is_moved_and_gives_the_same_tokens(keys, key_in_home, policy):
    assert tokens(**policy).card(VISA) == TOKEN == tokens().card(VISA)
    assert not key_in_home.exists() and [path.read_text().strip() for path in keys.iterdir()] == [KEY]
    key_in_home.write_text(KEY.upper())
    with pytest.raises(BadSetting, match="Remove one"):
        tokens().card(VISA)


@pytest.mark.parametrize("cause", ["names it", "another user", "no volume", "Not a directory"])
def test_a_key_stays_in_the_home_unless_its_new_place_is_safe(keys, key_in_home, monkeypatch, caplog, cause):
    if cause == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: key_in_home.stat().st_uid + 1)
    elif cause == "no volume":
        monkeypatch.setattr(card_key, "_is_ephemeral", keys.__eq__)
        with pytest.raises(BadSetting, match="lost with this container"):
            tokens("new").card(VISA)
    elif cause == "Not a directory":
        Path("config").touch()
    assert tokens(**{"key_file": key_in_home} if cause == "names it" else {}).card(VISA) == TOKEN
    assert key_in_home.exists() and cause in caplog.text
