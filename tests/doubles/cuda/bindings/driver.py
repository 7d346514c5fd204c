"""The driver double, as cuda-bindings shows it: each call answers with a tuple that starts with a status."""

import enum as _enum

import double_driver as _double
from double_driver import driver as _driver


class CUresult(_enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_NO_DEVICE = 100


class CUdevice_attribute(_enum.IntEnum):
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76


class _Handle:
    """Like the real ones, it is not an int."""

    def __init__(self, value):
        self._value = value

    def __int__(self):
        return self._value


def _ok(*results):
    return CUresult.CUDA_SUCCESS, *(result for result in results if result is not None)


def cuInit(Flags):
    _driver.is_started = True
    return (CUresult.CUDA_ERROR_NO_DEVICE,) if _double.SETTINGS["fault"] == "no_device" else _ok()


def cuDeviceGet(ordinal):
    _double.require(_driver.is_started and ordinal == 0, "no such device")
    return _ok(_Handle(0))


def cuDeviceGetName(length, dev):
    return _ok(f"{_double.NAME}\0".encode().ljust(length))


def cuDeviceGetAttribute(attrib, dev):
    return _ok(int(_double.SETTINGS["cc"].split(".")[attrib.value - 75]))


def cuDevicePrimaryCtxRetain(dev):
    return _ok(_Handle(1))


def cuCtxPushCurrent(ctx):
    return _ok(_driver.push())


def cuCtxPopCurrent():
    return _ok(_driver.pop(), _Handle(1))


def cuCtxSynchronize():
    return _ok(_driver.synchronize())


def cuStreamCreate(Flags):
    return _ok(_Handle(_driver.new_stream()))


def cuMemAlloc(bytesize):
    return _ok(_Handle(_driver.allocate(bytesize)))


def cuMemFree(dptr):
    return _ok(_driver.require_context(), _driver.free(int(dptr)))


def cuMemGetInfo():
    return _ok(*_driver.free_bytes())


def cuMemcpyHtoD(dstDevice, srcHost, ByteCount):
    return _ok(_driver.copy_in(int(dstDevice), srcHost, ByteCount))


def cuMemcpyDtoH(dstHost, srcDevice, ByteCount):
    return _ok(_driver.copy_out(dstHost, int(srcDevice), ByteCount))


def cuEventCreate(Flags):
    return _ok(_double.Event())


def cuEventRecord(hEvent, hStream):
    return _ok(hEvent.record_on(int(hStream)))


def cuEventSynchronize(hEvent):
    return _ok(_driver.synchronize())


def cuEventElapsedTime(hStart, hEnd):
    return _ok(hStart.until(hEnd))
