/// musl's allocator maps and unmaps a page or two for many of the allocations of a pass over a node.
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    cgward::run(std::env::args_os()).into()
}
