from etude_core.transport.service import run_service
from etude_policy.server import PolicyServer

run_service(lambda launch: PolicyServer(launch).run())
