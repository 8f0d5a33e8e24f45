"""Delayed delivery over gRPC. Its modules need the extra `duly[grpc]`."""
