"""Scoring a file."""

from typing import Annotated, Any

import pyarrow.compute as pc
from fastapi import APIRouter, Depends, Query, Response
from starlette.datastructures import UploadFile

from fraudstream.console.auth.access import Analyst, RequestContext, RequireRole
from fraudstream.console.auth.roles import Role
from fraudstream.console.errors import Refused
from fraudstream.console.uploads.reading import MAX_UPLOAD_BYTES, MAX_UPLOAD_ROWS, format_with
from fraudstream.console.uploads.scoring import KEPT_DAYS
from fraudstream.console.web import plots
from fraudstream.console.web.rendering import render, see
from fraudstream_schemas.errors import FraudstreamError

router = APIRouter()

_PAGE_ROWS = 50
_OPTIONS = (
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
def uploads_page(visit: Analyst) -> Response:
    return _page(visit)


@router.post("/uploads")
def score_file(
    visit: Annotated[RequestContext, Depends(RequireRole(Role.analyst, form_bytes=MAX_UPLOAD_BYTES))],
) -> Response:
    file = visit.form.get("file")
    try:
        if not isinstance(file, UploadFile) or not file.filename:
            raise Refused("Choose a file")
        form = format_with(visit.console.settings.files, _chosen(visit))
        upload = visit.console.uploads.score(file.filename[-200:], file.file, form, visit.user)
    except FraudstreamError as error:
        return _page(visit, status=getattr(error, "status", 422), error=str(error))
    return see(f"/uploads/{upload.id}")


@router.get("/uploads/{upload_id}")
def result_page(visit: Analyst, upload_id: str, page: Annotated[int, Query(ge=1, le=MAX_UPLOAD_ROWS)] = 1) -> Response:
    upload, rows = visit.console.uploads.result(upload_id, visit.user)
    ranked = pc.sort_indices(rows, [("score", "descending")])
    return render(
        visit.request,
        "upload",
        upload=upload,
        rows=rows.take(ranked[(page - 1) * _PAGE_ROWS :][:_PAGE_ROWS]).to_pylist(),
        page=page,
        more=page * _PAGE_ROWS < len(rows),
        charts=(plots.score_bands(rows), plots.alerts_in_time(rows)) if len(rows) else (),
    )


@router.get("/uploads/{upload_id}/result.csv")
def download(visit: Analyst, upload_id: str) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="decisions.csv"', "Cache-Control": "no-store"}
    return Response(visit.console.uploads.as_csv(upload_id, visit.user), media_type="text/csv", headers=headers)


def _chosen(visit: RequestContext) -> dict[str, str]:
    return {name: visit.field(name).strip() for name in _OPTIONS}


def _page(visit: RequestContext, **trouble: Any) -> Response:
    limits = {"megabytes": MAX_UPLOAD_BYTES >> 20, "rows": MAX_UPLOAD_ROWS, "days": KEPT_DAYS}
    return render(
        visit.request,
        "uploads",
        uploads=visit.console.uploads.recent(visit.user),
        limits=limits,
        chosen={name: visit.console.tokens.masked(value) for name, value in _chosen(visit).items()},
        **trouble,
    )
