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


def unsupported(field: str, message: str = "this server does not support it.") -> RequestError:
    return RequestError(message, field, code="unsupported")
