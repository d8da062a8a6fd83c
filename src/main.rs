//! The `tagway` binary. This file only chooses the allocator; the program is in `tagway-proxy`.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tagway_proxy::main()
}
