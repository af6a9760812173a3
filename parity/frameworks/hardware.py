"""What a device is made of. Rounding and speed both depend on it."""

import os

from parity.frameworks.devices import Device


def name_of(device: Device) -> str:
    """MindSpore must already be set to the device."""
    import cpuinfo  # type: ignore[import-untyped]
    import mindspore as ms

    if device.kind != "cpu":
        return str(ms.hal.get_device_name(device.index or 0))
    cpu = cpuinfo.get_cpu_info()
    # A virtual machine may give every generation of a brand the same name.
    model = "-".join(str(cpu[key]) for key in ("family", "model") if key in cpu)
    return f"{cpu.get('brand_raw') or cpu['arch']} {model}".strip() + f", {cores()} cores"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
