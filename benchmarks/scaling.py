"""A model of throughput on many GPUs. Nothing here is measured: the rates are assumptions."""

import argparse

HOST_STEP_BYTES = 30  # For each parameter: the norm's pass and the update's.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--billions", type=float, default=10.3, help="of parameters")
    add("--tokens", type=int, default=16_384, help="for each GPU and step")
    add("--tflops", type=float, default=400, help="that one GPU reaches in forward and backward")
    add("--link", type=float, default=40, help="GB/s between a GPU and its host")
    add("--host", type=float, default=300, help="GB/s of a host's memory, shared by its GPUs")
    add("--inside", type=float, default=300, help="GB/s for each GPU in a collective on one host")
    add("--across", type=float, default=100, help="GB/s for each GPU in one across hosts")
    add("--gpus-per-host", type=int, default=8)
    args = parser.parse_args()

    compute = 6 * args.billions * args.tokens / args.tflops / 1e3
    gigabytes = 2 * args.billions
    print("| GPUs | Host update | Synchronous step | Delayed step | Tokens/s | Of compute alone |")
    print("|---|---|---|---|---|---|")
    for gpus in (1, 2, 8, 32, 128):
        hosts = max(gpus / args.gpus_per_host, 1)
        collective = gigabytes * (1 - 1 / gpus) / (args.inside if hosts == 1 else args.across)
        link = gigabytes / gpus / args.link
        update = HOST_STEP_BYTES * args.billions / hosts / args.host
        backward = max(compute + collective, link)  # Gradients leave while it runs.
        upload = link + collective
        synchronous, delayed = backward + update + upload, max(backward, update) + upload
        print(
            f"| {gpus} | {update:.2f} s | {synchronous:.2f} s | {delayed:.2f} s | "
            f"{gpus * args.tokens / delayed:,.0f} | {compute / delayed:.0%} |"
        )


if __name__ == "__main__":
    main()
