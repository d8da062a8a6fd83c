//! What each middleware compiles to, and what is refused.
