//! Rekindle's exact kernels, as Candle ops.
