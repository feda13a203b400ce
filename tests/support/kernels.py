"""A real kernel, for a real GPU.

It is PTX, which the driver compiles, and needs a current context.
"""

import ctypes
import functools

PTX = b"""
.version 7.0
.target sm_70
.address_size 64

.visible .entry copy_words(.param .u64 target, .param .u64 source)
{
    .reg .u32 %block, %word;
    .reg .u64 %offset, %from, %to;
    mov.u32 %block, %ctaid.x;
    mul.wide.u32 %offset, %block, 4;
    ld.param.u64 %from, [source];
    ld.param.u64 %to, [target];
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.global.u32 %word, [%from];
    st.global.u32 [%to], %word;
    ret;
}
"""
WORD_BYTES = 4
NOWHERE = 256  # an address that nothing is mapped at

driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    if status:
        raise OSError(f"{name} returned {status}")


@functools.cache
def _kernel():
    module = ctypes.c_void_p()
    kernel = ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), PTX)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"copy_words")
    return kernel


def copy(stream_handle, target, source, size):
    addresses = [ctypes.c_uint64(target), ctypes.c_uint64(source)]
    parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, addresses))
    grid = (size // WORD_BYTES, 1, 1)
    block = (1, 1, 1)
    call(
        "cuLaunchKernel",
        _kernel(),
        *grid,
        *block,
        0,
        ctypes.c_void_p(stream_handle),
        parameters,
        None,
    )


def break_the_context():
    """After an illegal access, nearly every call fails until the process ends."""
    copy(0, NOWHERE, NOWHERE, WORD_BYTES)
    assert driver.cuCtxSynchronize() != 0
