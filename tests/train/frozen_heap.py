"""A fork server's last import. As in the agent's, the forks then share the heap's pages and copy fewer."""

import gc

gc.freeze()
