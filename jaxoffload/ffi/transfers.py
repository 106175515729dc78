"""The custom calls of the direct route. cpp/ffi/transfers.h has their other side."""

import functools

import jax
import numpy as np

from jaxoffload.kernel import handlers

FETCH, SEND = "jaxoffload_fetch", "jaxoffload_send"
_TICKET = jax.ShapeDtypeStruct((1,), np.int32)


@functools.cache
def register(is_cuda: bool) -> None:
    for target, handler in zip((FETCH, SEND), handlers.transfer_handlers(is_cuda), strict=True):
        jax.ffi.register_ffi_target(target, handler, platform="CUDA" if is_cuda else "cpu")


def first_ticket() -> jax.Array:
    """Each call takes the ticket of the one before it, which keeps them in order."""
    return jax.numpy.zeros(_TICKET.shape, _TICKET.dtype)


def fetch(ticket: jax.Array, site: int, like: jax.ShapeDtypeStruct) -> tuple[jax.Array, jax.Array]:
    """The next ticket, and the weights."""
    call = jax.ffi.ffi_call(
        FETCH, (_TICKET, like), has_side_effect=True, input_output_aliases={0: 0}
    )
    ticket, weights = call(ticket, site=np.int32(site))
    return ticket, weights


def send(ticket: jax.Array, gradient: jax.Array, site: int) -> jax.Array:
    """The next ticket."""
    call = jax.ffi.ffi_call(SEND, _TICKET, has_side_effect=True, input_output_aliases={0: 0})
    return call(ticket, gradient, site=np.int32(site))
