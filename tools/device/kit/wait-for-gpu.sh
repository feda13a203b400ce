#!/bin/sh
# Waits for CUDA at boot: a service that starts before the GPU would stay on the CPU all day.
# It runs as root, so that CUDA can load its modules and make its device files. The service may not.
readonly MOST_SECONDS=30 BOOT_SECONDS=120

uptime_seconds() { cut -d . -f 1 /proc/uptime; }

cuda_starts() {
    timeout "$MOST_SECONDS" python3 -I -c \
        'import ctypes, sys; sys.exit(ctypes.CDLL("libcuda.so.1").cuInit(0) != 0)' 2>/dev/null
}

[ "${BACKEND:-}" != onnxruntime ] || exit 0
deadline=$(($(uptime_seconds) + MOST_SECONDS))
# Long after the boot, waiting would only delay a restart's answers.
[ "$deadline" -le "$BOOT_SECONDS" ] || deadline=$BOOT_SECONDS
until cuda_starts; do
    if [ "$(uptime_seconds)" -ge "$deadline" ]; then
        echo "CUDA does not start, so the service goes on without waiting for it." >&2
        exit 0
    fi
    sleep 1
done
