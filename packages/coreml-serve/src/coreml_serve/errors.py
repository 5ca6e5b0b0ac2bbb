"""Why a request got no answer."""

from mlprogram import Error


class RequestError(Error):
    """`code` names the kind for a program, and `field` the part of the request that is at fault."""

    def __init__(
        self,
        message: str,
        field: str | None = None,
        status: int = 400,
        code: str = "invalid_value",
    ) -> None:
        super().__init__(message)
        self.field, self.status, self.code = field, status, code

    def __str__(self) -> str:
        return f"{self.field}: {self.args[0]}" if self.field else str(self.args[0])


MODEL_CHANGED = "model_changed"


def model_changed(cause: object) -> RequestError:
    message = f"The bundle changed on disk, so this request was stopped. Send it again. ({cause})"
    return RequestError(message, status=503, code=MODEL_CHANGED)


def unsupported(field: str, message: str = "this server does not support it.") -> RequestError:
    return RequestError(message, field, code="unsupported")
