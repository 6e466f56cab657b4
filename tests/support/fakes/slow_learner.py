"""The learner, which answers nothing until the third episode of practice is well under way."""

import time

from msgspec.structs import replace

from etude_core.config.training_settings import apply_values
from etude_core.transport.service import run_service
from etude_learner.server import LearnerServer
from etude_learner.trainers.offline_trainer import get_pretraining_config


class SlowLearnerServer(LearnerServer):
    def open_run(self, request):
        config = apply_values(request.config or get_pretraining_config(request.pretraining), {"sac.warmup_steps": 0})
        return super().open_run(replace(request, config=config))

    def train_on_episode(self, request):
        while len(list(self._launch.workspace.episodes.root.iterdir())) < 5:  # with the two demonstrations
            time.sleep(0.05)
        time.sleep(1)
        return super().train_on_episode(request)


run_service(lambda launch: SlowLearnerServer(launch).run())
