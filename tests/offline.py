"""python tests/offline.py COMMAND...: runs it with only the loopback address, where Linux allows.

libtpu, TensorFlow and Cloud Storage clients look for a cloud metadata server.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 1

if __name__ == "__main__":
    command = sys.argv[1:]
    if command[0] == "--inside":
        fcntl.ioctl(socket.socket(), SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
        command = command[1:]
    elif shutil.which("unshare") and subprocess.run(["unshare", "-rn", "true"]).returncode == 0:
        command = ["unshare", "-rn", sys.executable, __file__, "--inside", *command]
    else:
        print("This system cannot cut the tests off from the network.", file=sys.stderr)
    os.execvp(command[0], command)
