"""A zone that the file gives is applied, and one that is unclear is asked about."""

import pytest

from fraudstream_schemas.errors import BadFile
from tests.support.files import read, values_of


def clocks(content, **form):
    return [f"{time:%H:%M}" for time in values_of(read(content, **form), "event_time")]


def noon_in(zone, header="Time Zone"):
    return f"Date,Time,{header},Amount\n2024-07-01,12:00,{zone},1\n"


def test_each_row_has_its_own_zone_through_the_night_that_the_clocks_go_back():
    rows = "2024-10-27,02:10:00,CET,b,1\n2024-10-27,02:50:00,CEST,a,1\n2024-10-28,17:00:00,PDT,c,1\n"
    content = "Date,Time,TimeZone,Transaction ID,Amount\n" + rows
    assert clocks(content) == clocks(content, time_zone="Europe/Berlin") == ["00:50", "01:10", "00:00"]
    assert values_of(read(content), "transaction_id") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("header", "zone", "clock"),
    [
        ("tz", "Asia/Kolkata", "06:30"),
        ("timezone", "america/new_york", "16:00"),
        ("Time Zone", "+02:00", "10:00"),
        ("Time Zone", "-0330", "15:30"),
        ("Time Zone", "GMT+8", "04:00"),
        ("Time Zone", "UTC", "12:00"),
        ("Time Zone", "Eastern Time (US & Canada)", "16:00"),
        ("Time Zone", "", "12:00"),
        ("UTC Offset", "5.5", "06:30"),
        ("utc_offset_minutes", "-300", "17:00"),
        ("device_timezone", "Asia/Tokyo", "12:00"),
        ("zone", "WEST", "12:00"),
    ],
)
def test_a_zone_is_a_name_an_abbreviation_or_an_offset(header, zone, clock):
    assert clocks(noon_in(zone, header)) == [clock]


@pytest.mark.parametrize(
    ("zone", "home", "clock"), [("IST", "Asia/Kolkata", "06:30"), ("CST", "Asia/Shanghai", "04:00")]
)
def test_an_abbreviation_of_several_zones_needs_the_flag(zone, home, clock):
    with pytest.raises(BadFile, match=f"row 2: Time Zone '{zone}' names several zones.*--time-zone"):
        read(noon_in(zone))
    assert clocks(noon_in(zone), time_zone=home) == [clock]


@pytest.mark.parametrize("zone", ["Mars/Olympus", "local", "3", "-300", "+25:00", "../../etc/passwd"])
def test_what_is_no_zone_is_refused(zone):
    with pytest.raises(BadFile, match=r"row 2: Time Zone .* is not a zone"):
        read(noon_in(zone))


@pytest.mark.parametrize(
    ("header", "zone"),
    [("Zeitzone", "CEST"), ("zone", "Europe/Paris"), ("shop_tz", "+02:00"), ("Zone", "+0200"), ("tz_offset", "2")],
)
def test_a_column_of_zones_under_another_name_is_asked_about(header, zone):
    with pytest.raises(BadFile, match=f"--column time_zone={header}"):
        read(noon_in(zone, header))
    assert clocks(noon_in(zone, header), columns={"time_zone": header}) == ["10:00"]
    assert clocks(noon_in(zone, header), columns={"time_zone": ""}) == ["12:00"]


def test_a_time_that_is_absolute_is_not_moved():
    for header, time in (("date", "2024-07-01T12:00Z"), ("date", "1719835200"), ("timestamp_utc", "2024-07-01 12:00")):
        assert clocks(f"{header},timezone,amount\n{time},Asia/Tokyo,1\n") == ["12:00"]


def test_the_zone_of_another_time_is_not_applied():
    content = "Date,Time (UTC),timezone,amount\n2024-07-01,12:00,Asia/Tokyo,1\n"
    assert clocks(content, columns={"time_of_day": "Time (UTC)"}) == ["12:00"]
    content = "timestamp,local_time,timezone,amount\n2024-07-01 12:00,2024-07-01 21:00,Asia/Tokyo,1\n"
    with pytest.raises(BadFile, match="--column time_zone= "):
        read(content)
    assert clocks(content, columns={"time_zone": ""}) == clocks(content, columns={"event_time": "local_time"})


def test_a_row_without_a_zone_among_others_needs_the_flag():
    content = noon_in("CEST") + "2024-07-02,12:00,,1\n"
    with pytest.raises(BadFile, match=r"row 3: Time Zone is empty.*--time-zone"):
        read(content)
    assert clocks(content, time_zone="Europe/London") == ["10:00", "11:00"]


def test_a_zone_may_follow_the_time():
    times = ["13/07/2024 12:00 CEST", "14/07/2024 12:00 PM PDT", "2024-07-15 12:00 Asia/Tokyo"]
    content = "date,amount\n" + "".join(f"{time},1\n" for time in [*times, "2024-07-16T12:00+02:00[Europe/Paris]"])
    assert clocks(content) == ["10:00", "19:00", "03:00", "10:00"]


def test_a_zone_in_the_header_is_asked_about():
    content, columns = "Created (PST),amount\n2024-07-01 12:00,1\n", {"event_time": "Created (PST)"}
    with pytest.raises(BadFile, match=r"may be in PST.*--time-zone"):
        read(content, columns=columns)
    assert clocks(content, columns=columns, time_zone="America/Los_Angeles") == ["19:00"]
