from gpuret.ingest.decoders import from_pillow

__all__ = ["from_pillow"]
