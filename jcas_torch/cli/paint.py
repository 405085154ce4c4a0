"""The jcas-paint command, which opens the napari annotation widget."""

import gc
from typing import Any

from jcas_torch import presets
from jcas_torch.cli.config import PaintOptions, launch_command
from jcas_torch.cli.devices import select_device
from jcas_torch.cli.interrupts import guard_imports, handle_interrupt
from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import require_directory
from jcas_torch.utils.optional_imports import require_display, require_extra


@handle_interrupt()
def main() -> None:
    launch_command("paint", run_painting)


def run_painting(config: dict[str, Any]) -> None:
    options = PaintOptions.from_mapping(config)
    model_presets = presets.load_config_group("model")
    matching_presets = [name for name in presets.LIVE_PRESETS if model_presets[name] == options.model]
    if not matching_presets:
        raise InputError(f"model: jcas-paint takes {' or '.join(presets.LIVE_PRESETS)}, without overrides")
    input_directory, device = require_directory(options.input), select_device(options.device)
    require_display("jcas-paint", "on a server, connect with ssh -X")
    with guard_imports(), require_extra("napari", "jcas-paint"):
        import napari

        from jcas_torch.napari_plugin.widget import Panel

    # napari runs the GC whenever it removes a layer. Exclude torch's million long-lived objects from it.
    gc.freeze()
    viewer = napari.Viewer(title=f"jcas-paint: {input_directory.resolve().name}")
    panel = Panel(viewer, str(device), [f"device={options.device}"])
    viewer.window.add_dock_widget(panel, name="Paint and segment")
    panel.model_selector.setCurrentText(matching_presets[0])
    panel.open_directory(input_directory)
    napari.run()
