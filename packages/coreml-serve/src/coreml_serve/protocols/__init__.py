"""Each protocol, as an adapter: a request becomes a job, and its events become the answer."""
