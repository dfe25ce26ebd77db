"""Takes calls to the server that has their keys, and brings back the replies.

It has the connections, the breakers, and the following of failovers. It knows nothing of what a
script does: the lock's protocol is in the folder above.
"""
