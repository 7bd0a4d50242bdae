"""Builds the optional C++ libraries. They use neither Python's nor torch's headers, and are loaded with ctypes."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

LIBRARIES = {"dgcn.kernels._native": "kernels", "dgcn.partition._native": "kernels/partition"}
# Fused multiply-adds are written out where they are wanted, so that quantisation matches torch bit for bit.
COMPILE_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-pthread"]
OPENMP_PROBE = "#include <omp.h>\nint main() { return omp_get_max_threads() < 1; }\n"
BF16_PROBE = """#include <immintrin.h>
__attribute__((target("avx512bf16"))) __m512 dot(__m512 a) { return _mm512_dpbf16_ps(a, (__m512bh)a, (__m512bh)a); }
int main() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
"""


class BuildLibraries(build_ext):
    def build_extensions(self) -> None:
        # On macOS a second OpenMP runtime beside torch's own aborts the process, so plain threads serve there.
        wanted = sys.platform != "darwin" and os.environ.get("DGCN_OPENMP") != "0"
        openmp = ["-fopenmp"] if wanted and self._builds(OPENMP_PROBE, "-fopenmp") else []
        bf16 = ["-DDGCN_BF16"] if self._builds(BF16_PROBE) else []
        for extension in self.extensions:
            extension.extra_compile_args = COMPILE_FLAGS + openmp + bf16
            extension.extra_link_args = ["-pthread", *openmp]
        self._compile_in_parallel()
        super().build_extensions()

    def _builds(self, source: str, *flags: str) -> bool:
        command = getattr(self.compiler, "compiler_cxx", None)
        if not command:
            return False
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "probe.cpp").write_text(source)
            try:
                probe = subprocess.run([*command, *flags, "probe.cpp"], cwd=folder, capture_output=True)
            except OSError:
                return False
        return probe.returncode == 0

    def _compile_in_parallel(self) -> None:
        compile_serially = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
                return list(pool.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_each

    def get_export_symbols(self, extension: Extension) -> list[str]:
        return []

    def copy_file(self, source: str, target: str, *args: object, **options: object) -> tuple[str, bool]:
        """Replaces the file in one step, since a running process may have the old one mapped."""
        staged = f"{target}.{os.getpid()}"
        shutil.copy2(source, staged)
        os.replace(staged, target)
        return target, True


def files_in(folder: str, pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path(folder).glob(pattern))


setup(
    cmdclass={"build_ext": BuildLibraries},
    ext_modules=[
        Extension(name, sources, depends=files_in(folder, "*.h"), language="c++", optional=True)
        for name, folder in LIBRARIES.items()
        if (sources := files_in(folder, "*.cpp"))
    ],
)
