/// musl's allocator maps and unmaps a page or two in each call that the shim answers.
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    cgward_shim::launch::main()
}
