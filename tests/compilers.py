"""A compiler that needs a set share of the estimate, for tests of the search's decisions."""

import types

from jaxoffload.device.launch import Needs
from jaxoffload.finetune.sizing import estimate
from jaxoffload.fit import dry_run
from jaxoffload.fit.layouts import Layout


def follow_the_estimate(monkeypatch, ratio=1.0):
    """Returns its `ratio`, which may be changed, and the device bytes of all that it `compiled`."""
    compiler = types.SimpleNamespace(ratio=ratio, compiled=[])

    def compile_step(loss, blueprint, args, gpu):
        options, (rows, length) = blueprint.options, args[0]["tokens"].shape
        layout = Layout("bfloat16", "", options.transfer, options.stream_params, 1, rows)
        layout = layout._replace(offload_activations=options.offload_activations)
        use = estimate.device_use(loss.model, rows, length, layout)
        compiler.compiled.append(size := int(compiler.ratio * use.on_device()))
        return dry_run.CompiledStep(size, Needs(size, 0, use.offloaded))

    monkeypatch.setattr(dry_run, "compile_step", compile_step)
    return compiler
