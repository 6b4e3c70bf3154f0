"""The harness that runs README.md and the pages under docs/.

Every fenced block names the test that runs it, after its language:

    ```sh test=test_first_job

Only a drawing is exempt, as ```diagram. That test, in any folder, takes the `blocks` fixture, and fails if it
leaves one of its blocks unused. Each call uses up the next block, in the order of the page:

    def test_first_job(blocks, cluster):
        blocks.fill(IMAGE=BASE_IMAGE)               # placeholders, in every later block
        blocks.write("train.py")                    # a file: yaml, toml, a script
        output = blocks.run()                       # a `sh` block; every command must succeed
        blocks.shows(output)                        # a `text` block, against the real output
        blocks.step("torchrelay apply")             # one command of a `sh` block; how it starts is checked
        cluster.until_state("RUNNING")
        follower = blocks.start("torchrelay logs")  # one command, in the background
        blocks.step("torchrelay wait", code=1)
        assert "epoch" in follower.wait()
        names = blocks.python(model=model)          # a `python` block, in this process
        blocks.excerpt_of(DIGITS)                   # lines of a file that the test runs

Commands run as written in bash, in the test's working folder (a temporary one unless the test has moved),
with this environment's programs and the lab's on PATH. Variables and `cd` carry over to the next command.
Their output is what a terminal would show: both streams, as one string.

Blocks come from README.md first, then from the pages by file name; `blocks.turn_to("local.md")` chooses
another order. Each case of a parametrized test must use them all, unless they name one:
`test=test_life[cluster]`. A block may name several tests, and each of them must use it.
`matching.py` has the rules for shown output, and `test_pages.py` the checks on prose and links.
"""
