"""Runs the cells in its arguments in a real Jupyter kernel, and pauses before it ends that."""

import sys

import nbclient
import nbformat
from jupyter_client import KernelManager
from kit import pause, report

notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sys.argv[1:])))
manager = KernelManager(transport="ipc", ip="kernel")
client = nbclient.NotebookClient(notebook, km=manager, allow_errors=True)
client.execute(cleanup_kc=False)
try:
    outputs = [cell.outputs for cell in notebook.cells]
    report(kernel=manager.provisioner.pid, output=outputs[-1][0].text, outputs=outputs)
    pause()
finally:
    manager.shutdown_kernel()
