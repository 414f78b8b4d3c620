"""Validates changes to the rules. Where a second admin must approve a rule that declines, every way leads past here."""

import re
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from fraudstream.console.auth.roles import SHELL
from fraudstream.console.errors import Conflict, Forbidden, NotFound, RequestError, TooLarge, require_unchanged
from fraudstream.console.rules.publisher import Change, Published, Publisher, require_one_of
from fraudstream_schemas.control import Approvals, FeatureRequest, Proposal, Rule, Rules
from fraudstream_schemas.events import ACTIONS
from fraudstream_scorer.rules.store import RuleSet
from fraudstream_scorer.rules.syntax import BadRule

MAX_RULES = 200


class RuleStore:
    """Each method takes what a page showed as `seen`, and refuses the change if that is out of date."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher, self._tokens, self.read = publisher, publisher.tokens, publisher.read
        self.language, self.values = publisher.language, publisher.values

    def state(self, rule: Rule | None) -> dict[str, str]:
        """Returns what a page shows of a rule, for `require_unchanged`."""
        if rule is None:
            return {"The condition": "gone"}
        return {"The condition": rule.condition, "The action": rule.action, "The mode": _mode(rule)}

    def proposal_state(self, proposal: Proposal) -> dict[str, str]:
        replaced = proposal.replaces.name if proposal.replaces else "none"
        return self.state(proposal.rule) | {"The rule that it replaces": replaced}

    def put_rule(
        self, rule: Rule, replacing: str = "", not_card_numbers: bool = False, seen: Mapping[str, str] = {}
    ) -> Published:
        """Publishes the rule, in place of the one named `replacing` if there is one. It may have another name."""
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", rule.name):
            raise RequestError("A rule's name has from 1 to 64 letters, digits, dashes and underscores")
        if self._tokens.masked(rule.name) != rule.name:
            raise RequestError("A rule's name is on every decision that it makes, so it cannot hold a card number")
        require_one_of("action", rule.action, ACTIONS)
        rule = replace(rule, author=self.values.user(rule.author))

        def build(before: RuleSet) -> Change:
            require_unchanged(seen, self.state(old := before.rules.get(replacing)))
            return _put_or_propose(before, self._checked(before, rule, old, not_card_numbers), old)

        return self._publisher.publish(rule.author, build)

    def set_mode(self, name: str, shadow: bool, by: str, seen: Mapping[str, str] = {}) -> Published:
        def build(before: RuleSet) -> Change:
            old = self._unchanged_rule(before, name, seen)
            rule = replace(old, shadow=shadow, author=self.values.user(by))
            # Even a rule that would be refused today can be taken out of force.
            return _put_or_propose(before, rule if shadow else self._checked(before, rule, old), old)

        return self._publisher.publish(by, build)

    def remove_rule(self, name: str, by: str, seen: Mapping[str, str] = {}) -> Published:
        def build(before: RuleSet) -> Change:
            removed = self._unchanged_rule(before, name, seen)
            rules = Rules(before.version + 1, tuple(rule for rule in before.rules.values() if rule != removed))
            return Change([rules], "removed a rule", _described(removed), f"The rule {name} is removed.")

        return self._publisher.publish(by, build)

    def approve(self, name: str, by: str, seen: Mapping[str, str] = {}) -> Published:
        def build(before: RuleSet) -> Change:
            proposal = self._unchanged_proposal(before, name, seen)
            self._require_second_admin(proposal.rule.author, by)
            if (old := proposal.replaces) and self.state(old) != self.state(before.rules.get(old.name)):
                raise Conflict(f"The rule {old.name} has changed since this was proposed. Reject it, and propose anew.")
            old = old and before.rules[old.name]
            put = _put(before, self._checked(before, proposal.rule, old), old)
            detail = f"{put.detail}; proposed by {proposal.rule.author}"
            return Change([*put.records, _without(before.approvals, name)], "approved a rule", detail, put.summary)

        return self._publisher.publish(by, build)

    def reject(self, name: str, by: str, seen: Mapping[str, str] = {}) -> Published:
        def build(before: RuleSet) -> Change:
            rule = self._unchanged_proposal(before, name, seen).rule
            verb = "withdrew" if rule.author == self.values.user(by) else "rejected"
            records = [_without(before.approvals, name)]
            return Change(records, f"{verb} a proposed rule", _described(rule), f"You {verb} the proposal {name}.")

        return self._publisher.publish(by, build)

    def require_approval(self, required: bool, by: str) -> Published:
        """One admin can begin the requirement, or cancel a request to end it. Ending it takes two."""

        def build(before: RuleSet) -> Change:
            approvals = replace(before.approvals, required=True, ending_by=None)
            if required:
                return Change([approvals], "required approval", "", "A rule that declines needs a second admin.")
            if before.approvals.required and not before.approvals.ending_by:
                summary = "Approval stays required until a second admin agrees."
                return Change(
                    [replace(approvals, ending_by=self.values.user(by))], "asked to end approval", "", summary
                )
            if asked_by := before.approvals.ending_by:
                self._require_second_admin(asked_by, by)
            detail = f"as {asked_by} asked" if asked_by else ""
            return Change([Approvals()], "ended approval", detail, "A rule that declines needs no second admin.")

        return self._publisher.publish(by, build)

    def _checked(self, before: RuleSet, rule: Rule, old: Rule | None, not_card_numbers: bool = True) -> Rule:
        """Returns the rule as it is stored. With the `old` one's condition, it keeps its entities and time zone."""
        others = [each for each in before.rules.values() if each != old]
        if old:
            as_before = replace(rule, features=old.features or FeatureRequest(()))
            with suppress(BadRule):
                kept = self.language.checked(as_before, others, not_card_numbers)
                if old.condition in (rule.condition, kept.condition):
                    return kept
        return self.language.checked(rule, others, not_card_numbers)

    def _require_second_admin(self, asked_by: str, by: str) -> None:
        # The stored name may be a hash under an earlier card key.
        if asked_by == self.values.user(by) or self.values.revealed(asked_by) == by:
            raise Forbidden("You asked for this, so another admin must approve it")

    def _unchanged_rule(self, before: RuleSet, name: str, seen: Mapping[str, str]) -> Rule:
        require_unchanged(seen, self.state(before.rules.get(name)))
        if name not in before.rules:
            raise NotFound(f"There is no rule {name}")
        return before.rules[name]

    def _unchanged_proposal(self, before: RuleSet, name: str, seen: Mapping[str, str]) -> Proposal:
        if not (proposal := _proposal(before.approvals, name)):
            raise NotFound(f"No rule {name} waits for approval. Someone may have approved or rejected it.")
        require_unchanged(seen, self.proposal_state(proposal))
        return proposal


def _put_or_propose(before: RuleSet, rule: Rule, old: Rule | None) -> Change:
    """Puts the rule in place, or if it would decline payments in a way that nobody has approved, proposes it."""
    put, is_in_force = _put(before, rule, old), bool(old and not old.shadow and _is_same(rule, old))
    if not before.approvals.required or rule.action != "decline" or rule.shadow or is_in_force:
        return put
    if rule.author.startswith(SHELL):
        raise Forbidden(
            "A rule that declines needs two admins, and a command does not tell who runs it. "
            "Add the rule with --shadow, and make it live in the console."
        )
    if (other := _proposal(before.approvals, rule.name)) and other.rule.author != rule.author:
        raise Conflict(f"{other.rule.author} has proposed a rule {rule.name} already. Approve or reject that first.")
    if len(proposals := (*_without(before.approvals, rule.name).proposals, Proposal(rule, old))) > MAX_RULES:
        raise TooLarge(f"{MAX_RULES} rules wait for approval, which is the limit")
    summary = f"The rule {rule.name} waits for a second admin. Until then nothing changes."
    return Change([replace(before.approvals, proposals=proposals)], "proposed a rule", put.detail, summary)


def _put(before: RuleSet, rule: Rule, old: Rule | None) -> Change:
    if before.rules.get(rule.name, old) != old:
        raise Conflict(f"There is a rule {rule.name} already. Replace that one, or choose another name.")
    rule = replace(rule, since=old.since if old and _is_same(rule, old) else before.version + 1)
    rules = [rule if each == old else each for each in before.rules.values()] if old else [*before.rules.values(), rule]
    if len(rules) > MAX_RULES:
        raise TooLarge(f"There are {MAX_RULES} rules, which is the limit")
    action = "published a shadow rule" if rule.shadow else "published a rule"
    detail = _described(rule) + (f"; in place of the {_mode(old)} rule {_described(old)}" if old else "")
    summary = f"The rule {rule.name} {'runs in shadow' if rule.shadow else 'is live'}."
    return Change([Rules(before.version + 1, tuple(rules))], action, detail, summary)


def _proposal(approvals: Approvals, name: str) -> Proposal | None:
    return next((each for each in approvals.proposals if each.rule.name == name), None)


def _without(approvals: Approvals, name: str) -> Approvals:
    return replace(approvals, proposals=tuple(each for each in approvals.proposals if each.rule.name != name))


def _is_same(rule: Rule, other: Rule) -> bool:
    return (rule.name, rule.condition, rule.action) == (other.name, other.condition, other.action)


def _mode(rule: Rule) -> str:
    return "shadow" if rule.shadow else "live"


def _described(rule: Rule) -> str:
    return f"{rule.name}: {rule.action} if {rule.condition}"
