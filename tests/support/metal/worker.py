"""Talks to the sanitized process that runs kernels; worker.cpp is the other end."""

import atexit
import ctypes
import struct
import subprocess
import tempfile
import threading

import numpy as np

from .build import build_worker


class KernelFault(AssertionError):
    """A kernel broke a rule. Not a RuntimeError, so that no retry or fallback can hide it."""


class Memory:
    """The elements of a tensor in host memory, as runs of equal length."""

    def __init__(self, tensor):
        item = tensor.element_size()
        axes = sorted(
            (
                (stride * item, size)
                for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
                if stride
            ),
            reverse=True,
        )
        axes = [(stride, size) for stride, size in axes if size != 1]
        run_bytes = item
        while axes and axes[-1][0] == run_bytes:
            run_bytes *= axes.pop()[1]
        starts = np.array([tensor.storage_offset() * item % 16] if tensor.numel() else [], np.int64)
        for stride, size in axes:
            starts = (starts[:, None] + stride * np.arange(size)).ravel()
        self.starts = starts
        self.bytes = np.empty(0, np.uint8)
        if tensor.numel():
            first = np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(tensor.data_ptr()))
            strides, sizes = zip(*axes, (1, run_bytes), strict=True)
            self.bytes = np.lib.stride_tricks.as_strided(first, sizes, strides)


class Worker:
    """Starts on first use, and again after a fault."""

    def __init__(self):
        self._process = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def elements(self, library, kernel):
        """The name and the size of what each buffer holds."""
        (names,) = self._ask([b"describe", bytes(library), kernel.encode()], replies=1)
        pairs = [each.split(":") for each in names.decode().split(",")[:-1]]
        return [(name, int(size)) for name, size in pairs]

    def launch(self, library, kernel, threads, group_size, memories, dropped):
        """Returns how many atomic operations the kernel made."""
        header = struct.pack("8I", *threads, *group_size, len(memories), dropped)
        messages = [b"launch", bytes(library), kernel.encode(), header]
        for memory in memories:
            messages += [memory.starts.tobytes(), memory.bytes.tobytes()]
        atomics, *changes = self._ask(messages, 1 + len(memories))
        for memory, changed in zip(memories, changes, strict=True):
            if changed:
                memory.bytes[...] = np.frombuffer(changed, np.uint8).reshape(memory.bytes.shape)
        return struct.unpack("Q", atomics)[0]

    def _ask(self, messages, replies):
        with self._lock:
            if self._process is None:
                self._start()
            try:
                for message in messages:
                    self._process.stdin.write(struct.pack("Q", len(message)) + message)
                self._process.stdin.flush()
                return [self._receive() for _ in range(replies)]
            except (BrokenPipeError, struct.error):
                self._process.wait()
                self._log.seek(0)
                report = self._log.read()
                self._stop()
                raise KernelFault(f"{messages[2].decode()}: {report}") from None
            except BaseException:
                self._stop()  # Interrupted in mid-message.
                raise

    def _receive(self):
        (length,) = struct.unpack("Q", self._process.stdout.read(8))
        return self._process.stdout.read(length)

    def _start(self):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen([build_worker()], **pipes)

    def _stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._log.close()
            self._process = None
