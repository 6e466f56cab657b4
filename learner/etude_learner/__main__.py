from etude_core.transport.service import run_service
from etude_learner.server import LearnerServer

run_service(lambda launch: LearnerServer(launch).run())
