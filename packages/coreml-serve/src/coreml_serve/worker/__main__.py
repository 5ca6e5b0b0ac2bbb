"""Does the jobs that come over the socket on stdin, one at a time, until the server closes it."""

import logging
import pickle
import select
import socket
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import bundle_spec
from bundle_spec import locate
from bundle_spec.internal import BundleChangedError
from coreml_model_kit.runtime import Runtime
from coreml_serve import jobs, runtimes
from coreml_serve.errors import RequestError, model_changed
from mlprogram import Error


class Abandoned(BaseException):
    """No runtime's `except Exception` may swallow it."""


class Worker:
    def __init__(self, server: socket.socket) -> None:
        self._server = server
        self._model: Any = None

    def serve(self) -> None:
        while header := self._server.recv(jobs.HEADER.size, socket.MSG_WAITALL):
            job = pickle.loads(self._read(*jobs.HEADER.unpack(header)))
            if job is not None:  # which abandons a job that has ended
                self._send(jobs.Started())
                self._send(self._outcome(job))

    def _outcome(self, job: jobs.Job) -> jobs.Done | RequestError:
        try:
            return jobs.Done(self._do(job))
        except Abandoned:
            return RequestError("The client has left.", status=499, code="abandoned")
        except RequestError as error:
            return error
        except BundleChangedError as error:
            return model_changed(error)
        except (Error, OSError, MemoryError) as error:
            return RequestError(str(error) or "Out of memory.", status=500, code="model_failed")
        except Exception as error:
            traceback.print_tb(error.__traceback__)  # not its message, which may quote a prompt
            message = f"The model failed with {type(error).__name__}: {error}"
            return RequestError(message, status=500, code="model_failed")

    def _do(self, job: jobs.Job) -> Any:
        # Each job imports what it needs, so that a chat model loads no audio library.
        match job:
            case jobs.Locate(bundle, may_be_folder=True):
                return locate(bundle, undeclared=_require_runtime)
            case jobs.Locate(bundle):
                return Path(bundle_spec.pull(bundle).path)
            case jobs.Load():
                logging.disable()  # `Describe` gave the bundle's notices; others may quote a prompt
                self._model = _runtime(job)(job.folder, self._check_cancelled, **job.options)
                if jobs.stamp_of(job.folder) != job.stamp:
                    raise model_changed("it is no longer the one that was listed")
                return None
            case jobs.Describe():
                return _runtime(job).describe(job.folder, **job.options)
            case jobs.Write():
                from coreml_serve.worker.writing import write

                return write(self._model, job, self._emit)
            case jobs.Speak():
                from coreml_serve.worker.speaking import speak

                return speak(self._model, job, self._emit)
            case jobs.Proofread():
                from coreml_serve.worker.proofreading import proofread

                return proofread(self._model, job.text)

    def _check_cancelled(self) -> None:
        if select.select([self._server], [], [], 0)[0]:
            raise Abandoned

    def _emit(self, event: object) -> None:
        """With None it only checks that the client is still there."""
        self._check_cancelled()
        if event is not None:
            self._send(event)

    def _send(self, event: object) -> None:
        self._server.sendall(jobs.framed(event))

    def _read(self, size: int) -> bytes:
        if len(data := self._server.recv(size, socket.MSG_WAITALL)) < size:
            raise ConnectionResetError
        return data


def _runtime(job: jobs.Describe) -> Runtime:
    return entry_points(group=runtimes.GROUP)[job.runtime].load()


def _require_runtime(where: object, files: Collection[str]) -> None:
    runtimes.find(where, (), files)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    with suppress(ConnectionError):  # the server has gone
        Worker(socket.socket(fileno=sys.stdin.fileno())).serve()
