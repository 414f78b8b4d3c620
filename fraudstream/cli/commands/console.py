"""Commands for users, rules and lists."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fraudstream.cli.audit import operator
from fraudstream.cli.context import connect, load_settings
from fraudstream.cli.terminal import AsJson, show, stderr
from fraudstream.console.auth.roles import Role
from fraudstream_schemas.errors import BadFile, importing_extra

if TYPE_CHECKING:
    from fraudstream.console.auth.accounts import Accounts, Credentials
    from fraudstream.console.rules.lists import ListStore
    from fraudstream.console.rules.publisher import Published
    from fraudstream.console.rules.store import RuleStore
    from fraudstream_schemas.control import Rule

app = typer.Typer()
users, rules, lists = (typer.Typer(no_args_is_help=True) for _ in range(3))
app.add_typer(users, name="users", help="Manage who may use the console and the HTTP API.")
app.add_typer(rules, name="rules", help="Manage the rules that act beside the model.")
app.add_typer(lists, name="lists", help="Manage the block and allow lists.")

Condition = Annotated[str, typer.Argument(help="Such as 'card_count_1h > 5 and amount < 2'.")]
Values = Annotated[list[str] | None, typer.Argument(help="Cards, or values of another field.")]
Field = Annotated[str, typer.Option(help="A text field such as device_id, an entity, or attributes.NAME.")]
ValuesFile = Annotated[Path | None, typer.Option("--file", help="More values, one on each line.")]
NotCardNumbers = Annotated[
    bool, typer.Option("--not-card-numbers", help="Take ids that look like mistyped card numbers.")
]


@users.command("add")
def add_user(name: str, role: Annotated[Role, typer.Option()], as_json: AsJson = False) -> None:
    """Add a user, and print their token and password once."""
    with _accounts() as accounts:
        _show_once(accounts.add(name, role, operator()), as_json)


@users.command("reset")
def reset_user(name: str, as_json: AsJson = False) -> None:
    """Replace a user's token and password, and end their sessions."""
    with _accounts() as accounts:
        _show_once(accounts.reset(name, operator()), as_json)


@users.command("link")
def sign_in_link(name: str, as_json: AsJson = False) -> None:
    """Print a link that signs the user in once, within an hour."""
    with _accounts() as accounts:
        link = accounts.link(name, load_settings().console_url, operator())
    show({"link": link}, as_json, link)


@users.command("remove")
def remove_user(name: str, as_json: AsJson = False) -> None:
    """Remove a user and release their claims. The audit trail keeps what they did."""
    with _accounts() as accounts:
        accounts.remove(name, operator())
    show({"removed": name}, as_json)


@users.command("list")
def list_users(as_json: AsJson = False) -> None:
    """List the users and their roles."""
    with _accounts() as accounts:
        found = [{"name": user.name, "role": user.role} for user in accounts.all()]
    show({"count": len(found), "users": found}, as_json)


@rules.command("preview")
def preview_rule(condition: Condition, as_json: AsJson = False) -> None:
    """Show what a condition would have caught and cost on the archive."""
    from fraudstream.console.rules.preview import preview

    settings = load_settings()
    if not (result := preview(settings, condition)):
        raise BadFile(f"The rule is valid, but {settings.home} has no archive to try it on. The retrainer keeps one.")
    shares = {name: share for name, share in asdict(result).items() if name != "by_day" and isinstance(share, dict)}
    figures = {"period": result.period, "transactions": result.transactions, "unscored": result.unscored}
    figures |= {"computed": result.computed} if result.computed else {}
    show(figures | {"precision": result.precision, "outcome": shares}, as_json)


@rules.command("add")
def add_rule(
    name: str,
    condition: Condition,
    action: Annotated[Literal["review", "decline", "allow"], typer.Option()] = "review",
    shadow: Annotated[bool, typer.Option("--shadow", help="Only mark the decisions that it matches.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Replace the rule of this name.")] = False,
    not_card_numbers: NotCardNumbers = False,
    as_json: AsJson = False,
) -> None:
    """Publish a rule."""
    from fraudstream_schemas.control import Rule

    rule = Rule(name, condition, action, shadow, operator())
    with _stores() as (store, _):
        _show_published(store.put_rule(rule, name if replace else "", not_card_numbers), as_json)


@rules.command("remove")
def remove_rule(name: str, as_json: AsJson = False) -> None:
    """Remove a rule."""
    with _stores() as (store, _):
        _show_published(store.remove_rule(name, operator()), as_json)


@rules.command("require-approval")
def require_approval(as_json: AsJson = False) -> None:
    """Require two admins for a rule that declines. Only two admins in the console can end this."""
    with _stores() as (store, _):
        _show_published(store.require_approval(True, operator()), as_json)


@rules.command("list")
def list_rules(as_json: AsJson = False) -> None:
    """List the rules."""
    with _stores() as (store, _):
        published = store.read()
        listed = {"version": published.version, "rules": [_listed(store, each) for each in published.rules.values()]}
        if published.approvals.required:
            listed["proposed"] = [_listed(store, each.rule) for each in published.approvals.proposals]
    show(listed, as_json)


@lists.command("add")
def add_entries(
    name: Annotated[Literal["block", "allow"], typer.Argument(metavar="block|allow")],
    values: Values = None,
    field: Field = "card_id",
    file: ValuesFile = None,
    duration: Annotated[str, typer.Option("--for", help="Such as 24h or 30d. Without it, for good.")] = "",
    note: str = "",
    replace: Annotated[bool, typer.Option("--replace", help="Also replace entries that last longer.")] = False,
    not_card_numbers: NotCardNumbers = False,
    as_json: AsJson = False,
) -> None:
    """Put values on a list."""
    with _stores() as (_, store):
        listed = _all_values(values, file)
        published = store.add_entries(name, field, listed, duration, note, operator(), not_card_numbers, replace)
    _show_published(published, as_json)


@lists.command("remove")
def remove_entries(
    values: Values = None, field: Field = "card_id", file: ValuesFile = None, as_json: AsJson = False
) -> None:
    """Take values off whichever list holds them."""
    with _stores() as (_, store):
        _show_published(store.remove_entries(field, _all_values(values, file), operator()), as_json)


@lists.command("show")
def show_entries(
    search: Annotated[str, typer.Argument(help="Part of a value.")] = "",
    limit: Annotated[int, typer.Option(min=0)] = 100,
    as_json: AsJson = False,
) -> None:
    """Show the newest entries."""
    with _stores() as (rule_store, store):
        published = rule_store.read()
        _, found = store.search(published.entries, search)
        entries = store.shown(found[:limit])
    show({"version": published.version, "count": len(found), "entries": entries}, as_json)


@contextmanager
def _accounts() -> Iterator["Accounts"]:
    with importing_extra("console"):
        from fraudstream.console.auth.accounts import Accounts
        from fraudstream.console.db.database import Database
    with closing(Database(load_settings())) as database:
        yield Accounts(database)


@contextmanager
def _stores() -> Iterator[tuple["RuleStore", "ListStore"]]:
    with importing_extra("console"):
        from fraudstream.console.db.database import Database
        from fraudstream.console.rules.lists import ListStore
        from fraudstream.console.rules.publisher import Publisher
        from fraudstream.console.rules.store import RuleStore

        kafka = connect(make_topics=True)
    with closing(Database(kafka.settings)) as database:
        yield RuleStore(publisher := Publisher(kafka, database)), ListStore(publisher)


def _listed(store: "RuleStore", rule: "Rule") -> dict[str, object]:
    condition, author = store.values.revealed_all([rule.condition, rule.author])
    return {"name": rule.name, "condition": condition, "action": rule.action, "shadow": rule.shadow, "author": author}


def _show_published(published: "Published", as_json: bool) -> None:
    show({"version": published.version}, as_json)
    stderr.print(published.summary, soft_wrap=True)


def _show_once(credentials: "Credentials", as_json: bool) -> None:
    show(asdict(credentials), as_json)
    stderr.print("Only hashes of these are stored, so they cannot be shown again.")


def _all_values(values: list[str] | None, file: Path | None) -> list[str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines() if file else []
    except UnicodeDecodeError as error:
        raise BadFile(f"Cannot read {file}: it is not UTF-8 text") from error
    # The file's values come first, so that a refusal names its line.
    return [*map(str.strip, lines), *(values or ())]
