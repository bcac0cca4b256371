"""Compiles kernels, and adds the instructions that Numba lacks. All its internals are used here.

Only kernels can call the instructions. Like indexing, they check their bounds only under
NUMBA_BOUNDSCHECK=1. Words are little-endian.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils, event
from numba.extending import intrinsic

from fullcount.errors import notify

Function = TypeVar("Function", bound=Callable[..., Any])

# How many bytes `matches` and `high_bits` look at.
BLOCK = 64
_BYTE, _INT, _WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_ZERO_IS_DEFINED = ir.IntType(1)(0)


class _CompileNotice(event.Listener):
    """Explains the silence of a first run. Loading a kernel from the cache is no such event."""

    is_shown = False

    def on_start(self, started: Any) -> None:
        if not self.is_shown and started.data["dispatcher"].__module__.startswith("fullcount."):
            self.is_shown = True
            notify("Compiling kernels. This takes about a minute, and happens once.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


class _ReadOnly:
    """Finds a cache that cannot be written, where Numba would refuse to import the kernel."""

    def ensure_cache_path(self) -> None:
        pass


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (
        *caching.CompileResultCacheImpl._locator_classes,
        type("ReadOnlyChosen", (_ReadOnly, caching.UserProvidedCacheLocator), {}),
        type("ReadOnlyInTree", (_ReadOnly, caching.InTreeCacheLocator), {}),
    )


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImpl
    failed = False

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first sets up the whole compiler, which takes half a second."""
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            if not _Cache.failed:
                _Cache.failed = True
                notify(
                    f"Compiled kernels cannot be saved ({error.strerror}), so every run compiles "
                    "them. Set NUMBA_CACHE_DIR to a folder that can be written."
                )


def kernel(function: Function) -> Function:
    """Compiles to GIL-free machine code, cached on disk.

    Kernels allocate nothing, which lets Numba leave out its atomic reference counting.
    They are inlined into each other, since a call passes every array as seven arguments.
    """
    options = {"nogil": True, "error_model": "numpy", "forceinline": True, "_nrt": False}
    compiled: Any = numba.njit(**options)(function)
    compiled._cache = _Cache(function)
    return compiled


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any, size: Any) -> Any:
    """A pointer to `size` bytes of a contiguous array, from the byte `at`."""
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        room = builder.mul(array.nitems, array.itemsize)
        for offset in (at, builder.sub(builder.add(at, size), _WORD(1))):
            cgutils.do_boundscheck(context, builder, offset, room)
    return builder.gep(builder.bitcast(array.data, _BYTE.as_pointer()), [at])


def _block(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address = _address(context, builder, signature.args[0], args[0], args[1], _WORD(BLOCK))
    return builder.load(builder.bitcast(address, ir.VectorType(_BYTE, BLOCK).as_pointer()), align=1)


@intrinsic
def load_word(_: Any, data: Any, at: Any) -> Any:
    """The eight bytes from `at`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature.args[0], args[0], args[1], _WORD(8))
        return builder.load(builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic
def move(_: Any, source: Any, start: Any, target: Any, at: Any, length: Any) -> Any:
    """C's `memcpy`, of at least one byte. With a small constant length it is two instructions."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        read, written = (
            _address(context, builder, signature.args[i], args[i], args[i + 1], args[4])
            for i in (0, 2)
        )
        cgutils.raw_memcpy(builder, written, read, args[4], 1)
        return context.get_dummy_value()

    return types.none(source, types.int64, target, types.int64, types.int64), generate


@intrinsic
def store_word(_: Any, data: Any, at: Any, word: Any) -> Any:
    """Sets the eight bytes from `at`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature.args[0], args[0], args[1], _WORD(8))
        builder.store(args[2], builder.bitcast(address, _WORD.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(data, types.int64, types.uint64), generate


@intrinsic
def add_pair(_: Any, pairs: Any, index: Any, first: Any, second: Any) -> Any:
    """Adds to both int64 of `pairs[index]` with one instruction."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at, kind = builder.mul(args[1], _WORD(16)), ir.VectorType(_WORD, 2)
        address = _address(context, builder, signature.args[0], args[0], at, _WORD(16))
        address, pair = builder.bitcast(address, kind.as_pointer()), kind(None)
        for lane, value in enumerate(args[2:]):
            pair = builder.insert_element(pair, value, _INT(lane))
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)
        return context.get_dummy_value()

    return types.none(pairs, types.int64, types.int64, types.int64), generate


@intrinsic
def array_at(_: Any, address: Any, length: Any, dtype: Any) -> Any:
    """Memory that the caller keeps alive. By addresses, one call can take every column."""
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        data, size = (
            builder.inttoptr(args[0], item.as_pointer()),
            _WORD(context.get_abi_sizeof(item)),
        )
        context.populate_array(
            array, data=data, shape=[args[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(types.int64, types.int64, dtype), generate


@intrinsic
def matches(_: Any, data: Any, at: Any, byte: Any) -> Any:
    """A bit for each of the BLOCK bytes from `at`, set where it is `byte`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.VectorType(_INT, BLOCK)(None)
        block = _block(context, builder, signature, args)
        first = builder.insert_element(block.type(None), args[2], _INT(0))
        same = builder.icmp_unsigned("==", block, builder.shuffle_vector(first, first, zeros))
        return builder.bitcast(same, _WORD)

    return types.uint64(data, types.int64, types.uint8), generate


@intrinsic
def high_bits(_: Any, data: Any, at: Any) -> Any:
    """The highest bit of each of the BLOCK bytes from `at`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block = _block(context, builder, signature, args)
        return builder.bitcast(builder.icmp_signed("<", block, block.type(None)), _WORD)

    return types.uint64(data, types.int64), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Starts loading the byte at `offset` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature.args[0], args[0], args[1], _WORD(1))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])  # To read, keep, as data.
        return context.get_dummy_value()

    return types.none(array, types.int64), generate


@intrinsic
def hardware_crc32c(_: Any, crc: Any, word: Any) -> Any:
    """`crc` carried over eight more bytes, or -1 on a processor that is not x86 with SSE 4.2."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if "+crc32" not in context.codegen().magic_tuple()[2].split(","):
            return _WORD(-1)
        kind, name = ir.FunctionType(_WORD, [_WORD, _WORD]), "llvm.x86.sse42.crc32.64.64"
        step = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
        return builder.and_(step, _WORD(0xFFFFFFFF))  # Shows the compiler that it is not -1.

    return types.int64(types.int64, types.uint64), generate


def _counting(kind: Any, instruction: Callable[[Any, Any], Any]) -> Any:
    def typed(_: Any, word: Any) -> Any:
        return types.int64(kind), lambda context, builder, _, args: instruction(builder, args[0])

    return intrinsic(typed)


lowest_bit = _counting(types.uint64, lambda builder, word: builder.cttz(word, _ZERO_IS_DEFINED))
leading_zeros = _counting(types.int64, lambda builder, word: builder.ctlz(word, _ZERO_IS_DEFINED))
count_bits = _counting(types.uint64, lambda builder, word: builder.ctpop(word))
