# Does mini-swe-agent still solve its tasks under each strategy? It needs `mini` on PATH and a capable model:
#     prefixbench run mini-swe-agent --url http://127.0.0.1:8000
# The agent runs whatever shell commands the model writes, on this machine and with your rights. Use a container.
workload:
  kind: command
  time_limit_s: 600
  command: >-
    MSWEA_CONFIGURED=true MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True
    mini --model "openai/$PREFIXBENCH_MODEL" --task "$PREFIXBENCH_TASK" --yolo --exit-immediately
    --output ../trajectory.json
  tasks:
    - name: off-by-one
      prompt: page_count in paging.py gives one page too few when the last page is not full. Mend it.
      setup: printf 'def page_count(items, per_page):\n    return items // per_page\n' > paging.py
      check: python3 -c 'from paging import page_count as n; assert [n(0, 5), n(10, 5), n(11, 5)] == [0, 2, 3]'
    - name: rename
      prompt: Rename the function load_cfg to load_settings in every Python file here. Keep app.py working.
      setup: |
        printf 'def load_cfg():\n    return {"port": 8080}\n' > settings.py
        printf 'from settings import load_cfg\n\nprint(load_cfg()["port"])\n' > app.py
      check: test "$(python3 app.py)" = 8080 && grep -q load_settings settings.py && ! grep -q load_cfg *.py
    - name: find-in-log
      prompt: Find the one request in access.log that failed with status 500, and write its number into answer.txt.
      setup: |
        python3 -c 'for n in range(1000, 1400): print("request", n, "status", 500 if n == 1217 else 200)' > access.log
      check: test "$(cat answer.txt)" = 1217
    - name: early-detail
      prompt: >-
        Read README.txt first, and then delete it. Next read part1.txt, part2.txt, part3.txt and part4.txt, with one
        command for each. Last, do what README.txt said.
      setup: |
        echo 'Write the word juniper into answer.txt.' > README.txt
        for n in 1 2 3 4; do seq ${n}00 ${n}60 > part$n.txt; done
      check: test "$(cat answer.txt)" = juniper
strategies: [correct, repair, tokenpilot, sliding_window]
