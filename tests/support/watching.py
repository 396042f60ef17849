"""A watcher whose looks the test makes, one at a time."""

from functools import partial

from ckptconv.commands.watch.journal import Journal, WatchReport
from ckptconv.commands.watch.schedule import Schedule
from ckptconv.commands.watch.watcher import Watcher, WatchOptions
from ckptconv.pipeline.command_line import CommandLine
from ckptconv.pipeline.convert import plan_models
from ckptconv.pipeline.options import ConvertOptions, choose_layout
from ckptconv.pipeline.publishing.publish import WriteOptions
from ckptconv.storage.destination import ReplaceOptions


class Watching:
    def __init__(self, src="run", dst="out", **schedule):
        self.journal = Journal(WatchReport(src, dst), lambda verb, text: None, lambda text: None)
        plan = partial(self._plan, ConvertOptions(layout=choose_layout("", "safetensors", "5GB")))
        typed = CommandLine(["ckptconv", "watch", src, dst])
        writing = WriteOptions(ReplaceOptions(sync=False))
        watch = WatchOptions(src, dst, Schedule(**schedule), plan, {}, typed, writing, None)
        self._watcher = Watcher(watch, self.journal)

    @staticmethod
    def _plan(recipe, source):
        return plan_models(source, None, recipe)

    def poll(self, times=2):
        for _ in range(times):
            self._watcher.poll()
        return self

    @property
    def said(self):
        return "\n".join(self.journal.report.warnings)
