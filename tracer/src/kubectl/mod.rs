//! `kubectl dnsdrop`: the whole cluster from a laptop, through the API server alone.
