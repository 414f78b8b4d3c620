"""The pages that score an uploaded file and show its result."""

from typing import Annotated

import pyarrow.compute as pc
from fastapi import APIRouter, Depends, Query, Response
from starlette.datastructures import UploadFile

from fraudstream.console.auth.access import Analyst, RequestContext, RequireRole
from fraudstream.console.auth.roles import Role
from fraudstream.console.errors import RequestError
from fraudstream.console.uploads.reading import MAX_UPLOAD_BYTES, MAX_UPLOAD_ROWS, file_format_with
from fraudstream.console.uploads.scoring import KEPT_DAYS
from fraudstream.console.web import plots
from fraudstream.console.web.rendering import redirect, render
from fraudstream_schemas.errors import FraudstreamError

router = APIRouter()

Uploader = Annotated[RequestContext, Depends(RequireRole(Role.analyst, max_form_bytes=MAX_UPLOAD_BYTES))]
_PAGE_ROWS = 50
_FORMAT_OPTIONS = (
    "columns",
    "date_order",
    "time_unit",
    "time_zone",
    "repeated_hour",
    "decimal",
    "spending",
    "credit_marks",
    "encoding",
    "sheet",
    "skip_bad_rows",
)


@router.get("/uploads")
def uploads_page(ctx: Analyst) -> Response:
    return _page(ctx)


@router.post("/uploads")
def score_file(ctx: Uploader) -> Response:
    file = ctx.form.get("file")
    try:
        if not isinstance(file, UploadFile) or not file.filename:
            raise RequestError("Choose a file")
        file_format = file_format_with(ctx.console.settings.files, _chosen_options(ctx))
        upload = ctx.console.uploads.score(file.filename[-200:], file.file, file_format, ctx.user)
    except FraudstreamError as error:
        return _page(ctx, error)
    return redirect(f"/uploads/{upload.id}")


@router.get("/uploads/{upload_id}")
def result_page(ctx: Analyst, upload_id: str, page: Annotated[int, Query(ge=1, le=MAX_UPLOAD_ROWS)] = 1) -> Response:
    upload, rows = ctx.console.uploads.result(upload_id, ctx.user)
    ranked = pc.sort_indices(rows, [("score", "descending")])
    return render(
        ctx.request,
        "upload",
        upload=upload,
        rows=rows.take(ranked[(page - 1) * _PAGE_ROWS :][:_PAGE_ROWS]).to_pylist(),
        page=page,
        more=page * _PAGE_ROWS < len(rows),
        charts=(plots.score_histogram(rows), plots.alerts_over_time(rows)) if len(rows) else (),
    )


@router.get("/uploads/{upload_id}/result.csv")
def download(ctx: Analyst, upload_id: str) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="decisions.csv"', "Cache-Control": "no-store"}
    return Response(ctx.console.uploads.as_csv(upload_id, ctx.user), media_type="text/csv", headers=headers)


def _chosen_options(ctx: RequestContext) -> dict[str, str]:
    return {name: ctx.field(name).strip() for name in _FORMAT_OPTIONS}


def _page(ctx: RequestContext, error: FraudstreamError | None = None) -> Response:
    uploads = ctx.console.uploads.recent(ctx.user)
    limits = {"megabytes": MAX_UPLOAD_BYTES >> 20, "rows": MAX_UPLOAD_ROWS, "days": KEPT_DAYS}
    chosen = {name: ctx.console.tokens.masked(value) for name, value in _chosen_options(ctx).items()}
    return render(ctx.request, "uploads", error, uploads=uploads, limits=limits, chosen=chosen)
