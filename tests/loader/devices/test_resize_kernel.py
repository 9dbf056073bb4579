"""The GPU's kernel gives the pixels of the CPU's resizer. With no GPU, Triton's interpreter runs it."""

import json
import math

import pytest

from support import run_script

pytest.importorskip("triton")

SCRIPT = """
    import json, sys
    import torch
    from shardpipes._codecs.crops import Crop, resize_planes
    from shardpipes._loader.devices.resize_kernel import resize_crops

    torch.manual_seed(0)
    planar = torch.randint(256, (3, 90, 120), dtype=torch.uint8)
    interleaved = torch.randint(256, (50, 41, 3), dtype=torch.uint8).permute(2, 0, 1)
    cases = [
        (planar, Crop(5, 7, 100, 70)),
        (planar, Crop(0, 0, 120, 90, flip=True)),
        (planar, Crop(20, 10, 7, 9, flip=True)),
        (planar, Crop(119, 89, 1, 1)),
        (planar, Crop(10.25, 3.5, 80.4, 60.1, blend_edges=True)),
        (interleaved, Crop(0, 0.75, 41, 48.5, blend_edges=True)),
        (interleaved, Crop(3, 1, 9, 49)),
        (interleaved, Crop(2, 4, 19, 17)),
    ]
    out = torch.zeros((len(cases), 3, 17, 19), dtype=torch.uint8, device=sys.argv[1])
    resize_crops([image.to(out.device) for image, _ in cases], [crop for _, crop in cases], out)
    expected = [torch.from_numpy(resize_planes(image.numpy(), crop, (17, 19))) for image, crop in cases]
    print(json.dumps((out.cpu().int() - torch.stack(expected)).abs().amax((1, 2, 3)).tolist()))
"""


def test_no_value_differs_by_more_than_rounding(device):
    interprets = str(int(device == "cpu"))
    *resized, copied = json.loads(run_script(SCRIPT, device, env={"TRITON_INTERPRET": interprets}))
    assert (max(resized), copied) == (1, 0)


COMPILING = """
    import json
    import torch, triton
    from triton.backends.compiler import GPUTarget
    from shardpipes._codecs.crops import Crop
    from shardpipes._loader.devices import resize_kernel

    class AbsentGpu:
        '''What Triton asks of a driver in order to compile.'''
        get_current_device = get_current_stream = lambda *_: 0
        get_current_target = lambda _: GPUTarget("cuda", 90, 32)
        get_active_torch_device = lambda _: torch.device("cpu")

    class CompilesInsteadOfRunning:
        def __getitem__(self, grid, kernel=resize_kernel._resize):
            return lambda *arguments: launches.append(
                [len(kernel.warmup(*arguments, grid=grid).asm["cubin"]), grid]
            )

    triton.runtime.driver.set_active(AbsentGpu())
    resize_kernel._resize, launches = CompilesInsteadOfRunning(), []
    for count, side in (2, 4096), (70_000, 2):
        out = torch.empty((count, 3, side, side), dtype=torch.uint8)
        resize_kernel.resize_crops([out[0]] * count, [Crop(0, 0, 1, 1)] * count, out)
    print(json.dumps(launches))
"""


def test_the_kernel_compiles_and_its_grid_fits_cuda_for_large_images_and_large_batches(tmp_path):
    launches = json.loads(run_script(COMPILING, env={"TRITON_CACHE_DIR": str(tmp_path)}))
    assert [(size > 0, math.prod(grid)) for size, grid in launches] == [(True, 2 * 65_536), (True, 70_000)]
    assert all(extent <= 65_535 for _, grid in launches for extent in grid[1:])
