"""The pages that take a file, show how it was understood, and score it."""

from typing import Annotated
from zoneinfo import available_timezones

import msgspec
import pyarrow.compute as pc
from fastapi import APIRouter, Depends, Query, Response
from starlette.datastructures import UploadFile

from fraudstream.console.auth.access import Analyst, RequestContext, RequireRole
from fraudstream.console.auth.roles import Role
from fraudstream.console.errors import RequestError
from fraudstream.console.uploads import choices
from fraudstream.console.uploads.choices import OPTIONS, Choices
from fraudstream.console.uploads.columns import FIRST_ROWS
from fraudstream.console.uploads.drafts import Draft, Drafts
from fraudstream.console.uploads.reading import MAX_UPLOAD_BYTES, MAX_UPLOAD_ROWS, Reading
from fraudstream.console.uploads.scoring import KEPT_DAYS
from fraudstream.console.web import plots
from fraudstream.console.web.forms import Done, once
from fraudstream.console.web.rendering import render

router = APIRouter()

Uploader = Annotated[RequestContext, Depends(RequireRole(Role.analyst, max_form_bytes=MAX_UPLOAD_BYTES))]
_PAGE_ROWS = 50


class _Shown(msgspec.Struct):
    """What the page of a draft showed, from which its form's changes are told."""

    choices: Choices
    options: dict[str, str]
    headers: list[str]
    roles: list[str]


@router.get("/uploads")
def uploads_page(ctx: Analyst) -> Response:
    limits = {"megabytes": MAX_UPLOAD_BYTES >> 20, "rows": MAX_UPLOAD_ROWS, "days": KEPT_DAYS}
    return render(ctx.request, "uploads", uploads=ctx.console.uploads.recent(ctx.user), limits=limits)


@router.post("/uploads")
@once
def upload_file(ctx: Uploader) -> Response:
    if not isinstance(file := ctx.form.get("file"), UploadFile) or not file.filename:
        raise RequestError("Choose a file")
    name, content = ctx.console.tokens.masked(file.filename[-200:]), file.file.read()
    ctx.console.uploads.require_readable(name, content)
    return Done(f"/uploads/drafts/{_drafts(ctx).add(name, content).id}")


@router.get("/uploads/drafts/{draft_id}")
def draft_page(ctx: Analyst, draft_id: str) -> Response:
    reading = _read(ctx, draft := _drafts(ctx).get(draft_id))
    options = {name: choices.option_text(reading.format, name) for name in OPTIONS}
    shown = _Shown(
        draft.choices, options, [each.header for each in reading.columns], [each.role for each in reading.columns]
    )
    return render(
        ctx.request,
        "upload_draft",
        draft=draft,
        reading=reading,
        rows=next(reading.stream.batches())[:FIRST_ROWS].to_pylist() if reading.stream else [],
        notes=map(choices.in_words, reading.stream.notes if reading.stream else ()),
        shown=msgspec.to_builtins(shown),
        options=OPTIONS,
        roles={role: choices.role_label(role) for role in reading.roles},
        zones=sorted(available_timezones()),
    )


@router.post("/uploads/drafts/{draft_id}")
@once
def correct_or_score(ctx: Analyst, draft_id: str) -> Response:
    drafts, uploads = _drafts(ctx), ctx.console.uploads
    draft = Draft(draft_id, drafts.get(draft_id).name, _corrected(ctx), "use_archive" in ctx.form)
    drafts.save(draft)
    if "score" not in ctx.form:
        return Done(f"/uploads/drafts/{draft.id}")
    reading = _read(ctx, draft)
    if reading.questions or not reading.stream:
        return Done(f"/uploads/drafts/{draft.id}", "Nothing is scored yet, since a question is open.")
    return Done(f"/uploads/{uploads.score(reading.stream, ctx.user, draft.use_archive).id}")


@router.get("/uploads/{upload_id}")
def result_page(ctx: Analyst, upload_id: str, page: Annotated[int, Query(ge=1, le=MAX_UPLOAD_ROWS)] = 1) -> Response:
    upload, rows = ctx.console.uploads.result(upload_id, ctx.user)
    ranked = pc.sort_indices(rows, [("score", "descending")])
    return render(
        ctx.request,
        "upload",
        upload=upload,
        notes=map(choices.in_words, upload.notes),
        rows=rows.take(ranked[(page - 1) * _PAGE_ROWS :][:_PAGE_ROWS]).to_pylist(),
        page=page,
        more=page * _PAGE_ROWS < len(rows),
        charts=(plots.score_histogram(rows), plots.alerts_over_time(rows)) if len(rows) else (),
    )


@router.get("/uploads/{upload_id}/result.csv")
def download(ctx: Analyst, upload_id: str) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="decisions.csv"', "Cache-Control": "no-store"}
    return Response(ctx.console.uploads.as_csv(upload_id, ctx.user), media_type="text/csv", headers=headers)


def _drafts(ctx: RequestContext) -> Drafts:
    return Drafts(ctx.console.uploads.drafts_folder, ctx.user.name, ctx.secret)


def _read(ctx: RequestContext, draft: Draft) -> Reading:
    return ctx.console.uploads.read(draft.name, _drafts(ctx).content(draft), draft.choices)


def _corrected(ctx: RequestContext) -> Choices:
    """Returns the choices that the page showed, with the answers that were ticked and then the lists that changed."""
    try:
        shown = msgspec.json.decode(ctx.field("shown"), type=_Shown)
        chosen = shown.choices
        for name in (name for name in ctx.form if name.startswith("answer-")):
            chosen = choices.merged(chosen, msgspec.json.decode(ctx.field(name), type=Choices))
        for name, before in shown.options.items():
            if (text := ctx.field(name).strip()) != before:
                chosen[name] = choices.option_value(name, text)
        wanted = [ctx.field(f"column-{index}") for index in range(len(shown.roles))]
        chosen = choices.with_roles(chosen, shown.headers, shown.roles, wanted)
        choices.file_format(ctx.console.settings.files, chosen)
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise RequestError("This form is damaged. Open the page again.") from error
    return chosen
