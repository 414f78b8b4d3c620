"""Fills in and sends a page's forms as a browser would, for tests that need no script."""

import html
import re
from html.parser import HTMLParser

from tests.console.support import csrf_of


class _Forms(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.forms, self._select = [], None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        named = dict(attributes)
        if tag == "form":
            self.forms.append((named["action"], {}))
        elif tag == "select":
            self._select = named["name"]
        elif tag == "option" and self._select and (self._select not in self.forms[-1][1] or "selected" in named):
            self.forms[-1][1][self._select] = named["value"]
        elif tag == "input" and (named.get("type") not in ("checkbox", "radio") or "checked" in named):
            self.forms[-1][1][named["name"]] = named.get("value", "")

    def handle_endtag(self, tag):
        if tag == "select":
            self._select = None


def form_of(page, action):
    """The values that the page's last form with this action holds."""
    return dict(_Forms(page.raise_for_status().text).forms)[action]


def words_of(page):
    """The page's text, without its markup, style and script."""
    return " ".join(html.unescape(re.sub(r"(?s)<(style|script)>.*?</\1>|<[^>]*>", " ", page.text)).split())


def upload(client, name, content):
    """Takes an upload's first step, and returns the page of its second."""
    form = {"csrf": csrf_of(client.get("/uploads"))}
    return client.post("/uploads", data=form, files={"file": (name, content)}, follow_redirects=True)


def score(client, draft, **changes):
    """Gives each question on the draft's page its first answer, and presses Score. Returns the page that follows."""
    answers = dict(reversed(re.findall(r'type="radio" name="([^"]+)" value="([^"]+)"', draft.text)))
    form = form_of(draft, draft.url.path) | {name: html.unescape(value) for name, value in answers.items()}
    return client.post(draft.url.path, data=form | changes | {"score": ""}, follow_redirects=True)
