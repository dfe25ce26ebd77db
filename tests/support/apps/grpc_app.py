import sys

if sys.argv[1] == "gevent":
    from gevent import monkey

    monkey.patch_all()
    from grpc.experimental.gevent import init_gevent

    init_gevent()

from concurrent.futures import ThreadPoolExecutor

import grpc
from ledger import credit, locks

from userlock import read_only
from userlock.integrations.grpc import UserLockInterceptor

methods = {
    "locked": lambda request, context: credit("locked") or b"ok",
    "unlocked": read_only(lambda request, context: credit("unlocked") or b"ok"),
}
handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
server = grpc.server(
    ThreadPoolExecutor(32),
    [grpc.method_handlers_generic_handler("Shop", handlers)],
    interceptors=[UserLockInterceptor(locks, user=lambda request, context: request.decode())],
)
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
server.wait_for_termination()
