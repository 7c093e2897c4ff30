"""Records the requests that the user's own clients send to models, as steps.

`hooks` wraps the HTTP libraries in `clients` while a run is working. A request that matches one
of the `apis` becomes an `Exchange`, which replays it or saves its reply. `Chat` shares the
prices, the throttle and the reading of errors. This package guarantees:

- It imports no HTTP library, touches no request outside a task or a scorer, and puts back all
  that it has wrapped.
- A request or a reply that it cannot understand passes unchanged.
- No header and no address is stored.
"""
