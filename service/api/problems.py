"""Turns every error into an application/problem+json response."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from service.errors import Code, Failure, OctavoError, unexpected

MEDIA_TYPE = "application/problem+json"
_STATUS: dict[Code, int] = {
    "invalid_request": 422,
    "invalid_options": 422,
    "invalid_model": 422,
    "invalid_dataset": 422,
    "not_found": 404,
    "ambiguous_engine": 409,
    "range_not_satisfiable": 416,
    "storage_error": 507,
}


class Problem(Failure):
    """RFC 9457's members, beside those of a job's `error`."""

    title: str
    status: int
    detail: str


def problem(failure: Failure, status: int | None = None, headers: Mapping[str, str] | None = None) -> Response:
    status = status or _STATUS.get(failure.code, 500)
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=failure.message, **failure.model_dump())
    return Response(body.model_dump_json(), status, headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    @app.exception_handler(OctavoError)
    @app.exception_handler(Exception)
    def on_error(_request: Request, error: Exception) -> Response:
        return problem(unexpected(error))

    @app.exception_handler(RequestValidationError)
    def on_bad_parameter(_request: Request, error: RequestValidationError) -> Response:
        message = " ".join(f"{fault['loc'][-1]}: {fault['msg']}." for fault in error.errors())
        return problem(Failure(code="invalid_request", message=message, hint="/docs describes each parameter."))

    @app.exception_handler(HTTPException)
    def on_bad_route(request: Request, error: HTTPException) -> Response:
        code: Code = "not_found" if error.status_code == 404 else "invalid_request"
        message = f"{request.method} {request.url.path}: {error.detail}."
        failure = Failure(code=code, message=message, hint="/docs lists the routes.")
        return problem(failure, error.status_code, error.headers)
